# docker build --file deploy/cpu-worker.Dockerfile --tag enginesmith-cpu-worker .
FROM python:3.11-slim

# With worker,rtx it also builds the rtx targets, which need no GPU to build.
ARG EXTRAS=worker
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

RUN useradd --uid 10001 --create-home --home-dir /var/lib/enginesmith enginesmith
USER 10001
WORKDIR /var/lib/enginesmith
ENV ENGINESMITH_HOME=/var/lib/enginesmith

CMD ["enginesmith", "worker"]
