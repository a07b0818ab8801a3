# Give this after compose.yaml, to serve on the machine's NVIDIA GPUs.
services:
  aviary:
    image: aviary:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
