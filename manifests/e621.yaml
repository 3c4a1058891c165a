# A template for the published Hydra 3.5, with labels from e621's database export (https://e621.net/db_export/).
# Set E621_DATA to the folder that holds the exports and the images, list your tags, and run:
#
#   jtp-dist plan manifests/e621.yaml
#   torchrun --nproc-per-node 8 -m jtp_dist manifests/e621.yaml

model: hf://RedRocket/Hydra@cfa9b0a1ffcf2b8df8553be7673210fd60fba23b/models/hydra-3.5.safetensors
workspace: ../workspace/e621

sources:
  - kind: table
    path: ${E621_DATA}/posts.csv.gz
    images: ${E621_DATA}/originals  # Named by md5 or id, in any subfolder.

aliases: ${E621_DATA}/tag_aliases.csv.gz
implications: ${E621_DATA}/tag_implications.csv.gz

cache:
  max_seqlen: 1024  # Up to 2.5 MB of cache for each image.
  # path: /scratch/jtp-cache  # A larger disk, which several workspaces may share.

defaults:
  max_positives: 2000
  test_fraction: 0.1  # Report metrics from images that no choice has seen.

# List tags that the base lacks: clients keep the base's threshold for one that it has.
tags:
  - {name: my_species, category: species, implies: [canid, canine, fox], hard_negatives: [fox, wolf]}
  - {name: my_character, category: character, init_from_tag: wolf}
