# An image for `draftwood serve` and for every node of a Ray cluster. It has passed hadolint, and has never been built.
#
#   docker build --tag draftwood .
#   docker run --gpus all --init --shm-size 16g --stop-timeout 300 --publish 127.0.0.1:30000:30000 \
#       --volume models:/home/draftwood/.cache --env DRAFTWOOD_API_KEY --env HF_TOKEN draftwood

FROM python:3.11-slim-bookworm

# Triton and the CPU kernels compile as they start. KubeRay's probes use wget. The wheels bring CUDA's libraries.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# For a machine without GPUs, pass --build-arg EXTRAS=otlp.
ARG EXTRAS=cuda,otlp
COPY pyproject.toml README.md LICENSE /source/
COPY draftwood /source/draftwood
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --create-home --uid 1000 draftwood \
    && install --directory --owner draftwood /home/draftwood/.cache

# These halve the processor time that Serve takes to pass on a chunk of a stream.
ENV RAY_SERVE_PROXY_USE_GRPC=1 \
    RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH=1073741824 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 \
    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0
# By default, Ray runs the ranks at a lower priority than other processes.
ENV RAY_worker_niceness=0

USER 1000
WORKDIR /home/draftwood
EXPOSE 30000
CMD ["draftwood", "serve", "--host", "0.0.0.0"]
