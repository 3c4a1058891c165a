"""Commands that apply the published heads to images: predict, evaluate, verify and scan."""
