"""The tagging apps: which bases each one loads, and where it looks for which files."""

from dataclasses import dataclass
from typing import Literal

from jtp_dist.errors import InputError
from jtp_dist.manifest.values import suggestion
from jtp_dist.model.architecture import Architecture
from jtp_dist.model.bases import hydra35, jtp3

BASE_NAMES = {jtp3.ARCHITECTURE.name: "JTP-3", hydra35.ARCHITECTURE.name: "Hydra 3.5"}
JTP3 = "hf://RedRocket/Hydra/models/jtp-3-hydra.safetensors"

# "merged" is the merged base, and "tags", "val" and "calibration" are JTP-3's CSV files for it. "onnx" takes an image
# on its grid, and "square_onnx" takes the white square that the WD taggers take.
Kind = Literal["merged", "tags", "val", "calibration", "onnx", "square_onnx", "labels", "wd_labels", "info"]


@dataclass(frozen=True, kw_only=True)
class App:
    """In every text, {name} stands for --name, and {seqlen} for the release's max_seqlen."""

    title: str
    out: str  # What the user gives as OUT.
    folder: str = ""  # Within OUT. It holds the files and the export's record.
    files: dict[Kind, str]
    only_jtp3: bool = False
    then: str  # What to do next.

    def loads(self, architecture: Architecture) -> bool:
        return architecture is jtp3.ARCHITECTURE or not self.only_jtp3


_JTP3_FILES: dict[Kind, str] = {"merged": "models/jtp-3-hydra.safetensors", "tags": "data/jtp-3-hydra-tags.csv"}
_OLDER_CLIENT_FILES: dict[Kind, str] = _JTP3_FILES | {
    "val": "data/jtp-3-hydra-val.csv",
    "calibration": "calibration.csv",
}

APPS = {
    "redrocket": App(
        title="RedRocket's current client",
        out="the client's folder",
        files={"merged": "models/{name}.safetensors", "tags": "data/{name}-tags.csv", "val": "data/{name}-val.csv"},
        then="Start the client with --model models/{name}.safetensors --seqlen {seqlen}.",
    ),
    "redrocket-old": App(
        title="RedRocket's older client",
        out="the client's folder",
        files=_OLDER_CLIENT_FILES,
        only_jtp3=True,
        then="Start the client with --seqlen {seqlen}.",
    ),
    "comfyui": App(
        title="ComfyUI-RR-JointTagger",
        out="ComfyUI's folder",
        folder="models/RedRocket",
        files={
            "merged": "jtp-3-hydra.safetensors",
            "tags": "tags/jtp-3-hydra-tags.csv",
            "val": "tags/jtp-3-hydra-val.csv",
        },
        only_jtp3=True,
        then="Restart ComfyUI, and use the node JTP-3 Hydra Tagger with a seqlen of {seqlen}.",
    ),
    "taggui": App(
        title="TagGUI",
        out="the models directory of TagGUI's settings",
        folder="wd-tagger-{name}",  # TagGUI tells the kind of a model by these two words.
        files={"square_onnx": "model.onnx", "wd_labels": "selected_tags.csv"},
        then="Restart TagGUI, choose the model wd-tagger-{name}, and set its minimum probability to 0.70.",
    ),
    "taggui-murf": App(
        title="Murf-Code's fork of TagGUI",
        out="the fork's models folder, such as ~/.local/share/taggui/models",
        folder="jtp-3-hydra",
        files=_JTP3_FILES,
        only_jtp3=True,
        then="Restart the fork, and choose the model JTP-3 Hydra tagger.",
    ),
    "tail-tagger": App(
        title="tail-tagger",
        out="tail-tagger's folder",
        folder="classifiers/JTP-3",
        files={"merged": "jtp-3-hydra.safetensors"},
        only_jtp3=True,
        then="Restart tail-tagger, and choose the classifier JTP-3 Hydra.",
    ),
    "e6autotagger": App(
        title="E6AutoTagger",
        out="E6AutoTagger's folder",
        folder="JTP-3",
        files=_OLDER_CLIENT_FILES,
        only_jtp3=True,
        then="Restart its backend.",
    ),
    "hydrus": App(
        title="clanker-hydrus-tagger, wd-e621-hydrus-tagger",
        out="the tagger's folder",
        folder="model/{name}",
        files={"square_onnx": "model.onnx", "labels": "model-labels.csv", "info": "info.json"},
        then="Run the tagger with --model {name} --threshold 0.70.",
    ),
}


def find_app(name: str) -> App:
    if name.lower() not in APPS:
        hint = suggestion(name, APPS) or "."
        raise InputError(f'--for: "{name}" is not among the apps that `--for list` names{hint}')
    return APPS[name.lower()]


def check_loads(app: App, architecture: Architecture) -> None:
    if not app.loads(architecture):
        others = ", ".join(name for name, other in APPS.items() if other.loads(architecture))
        raise InputError(
            f"{app.title} loads only JTP-3, and these heads are for {BASE_NAMES[architecture.name]}. They work with "
            f"--for {others}, with --onnx, and with `predict --write captions`. For this app, train them on JTP-3, "
            f"which extracts every image again: model: {JTP3}"
        )


def advice_on_bases() -> list[str]:
    """What `init` says, before the user spends a night on extraction."""
    either = ", ".join(name for name, app in APPS.items() if not app.only_jtp3)
    only = ", ".join(name for name, app in APPS.items() if app.only_jtp3)
    return [
        f"`predict` works with either base, and so does `export --for` with these apps: {either}.",
        f"These apps load only JTP-3: {only}.",
        f"Choose now, since another base means extracting every image again. JTP-3 is {JTP3}",
    ]
