# Real images on a stand-in base. launch/clipart.sh gets both and runs this.
# The images are the Open Clip Art Library's, in the public domain, labelled by the folders that it sorted them into.

model: ../models/siglip-standin.safetensors
workspace: ../workspace/clipart

sources:
  - {kind: tree, path: /usr/share/openclipart/png}

cache:
  max_seqlen: 128

defaults:
  max_positives: 100

tags:
  - {name: animals, category: species}
  - arrows
  - cards
  - flags
  - food
  - geography
  - office
  - people
  - tools
  - transportation
