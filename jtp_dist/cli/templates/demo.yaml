# The demo: eight tags, learnt offline from drawn images on a tiny base.
#
#   torchrun --nproc-per-node 8 -m jtp_dist THIS_FILE      or, in one process:  jtp-dist THIS_FILE
#
# For your own data, change `model`, `sources` and `tags` as the comments show, or let `jtp-dist init DIR` write them.
# Paths are relative to this file. The results appear in <this file's name>.workspace/current, beside it.

model: builtin:demo
# model: hf://RedRocket/Hydra@cfa9b0a1ffcf2b8df8553be7673210fd60fba23b/models/hydra-3.5.safetensors
# model: hf://RedRocket/Hydra@cfa9b0a1ffcf2b8df8553be7673210fd60fba23b/models/jtp-3-hydra.safetensors

sources:
  - {kind: demo}
  # - {kind: folders, path: train}                          # <tag>/positive and <tag>/negative
  # - {kind: tree, path: pictures}                          # each folder on an image's path is one of its tags
  # - {kind: captions, path: dataset}                       # a text file beside each image
  # - {kind: table, path: posts.csv.gz, images: originals}  # a booru's export, or a sheet of path,tags

cache:
  max_seqlen: 64  # Patches per image. Remove this line for the published bases, which use 1024.

defaults:  # Any setting of a tag.
  retrain_after: 0.01

tags:
  - red_circle
  - green_triangle
  - blue_square
  - yellow_pentagon
  - pink_hexagon
  - cyan_octagon
  - stripes
  - {name: night, category: meta}
