"""The merged base as an ONNX graph. These modules need the extra jtp-dist[onnx]."""
