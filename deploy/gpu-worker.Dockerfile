# docker build --file deploy/gpu-worker.Dockerfile --tag enginesmith-gpu-worker .
# The image holds NVIDIA's libraries under NVIDIA's licence: keep it inside your organisation.
FROM python:3.11-slim

# An engine loads only on the release that built it, so name the one that you ship with, as tensorrt-cu12==10.3.0.
# With tensorrt-rtx-cu12 the worker builds and measures the rtx targets.
# CUDA 12 runs on every driver from r525. tensorrt-cu13, which is also what plain tensorrt means, needs r580.
ARG TENSORRT="tensorrt-cu12>=10.3,<12"
# The bindings of CUDA 12 work with its drivers and with later ones.
RUN pip install --no-cache-dir "${TENSORRT}" "cuda-bindings>=12.8,<13"
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[worker]"

RUN useradd --uid 10001 --create-home --home-dir /var/lib/enginesmith enginesmith
USER 10001
WORKDIR /var/lib/enginesmith
ENV ENGINESMITH_HOME=/var/lib/enginesmith
# The NVIDIA Container Toolkit mounts the host's driver; the wheels bring the rest of CUDA.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Naming the GPU makes a container that was given none fail, rather than serve cpu alone.
CMD ["enginesmith", "worker", "--gpu", "0"]
