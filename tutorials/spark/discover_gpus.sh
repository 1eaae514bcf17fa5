#!/bin/sh
# Tells Spark of one GPU, whether or not the machine has one. A real script would ask nvidia-smi.
echo '{"name": "gpu", "addresses": ["0"]}'
