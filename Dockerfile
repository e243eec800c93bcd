# docker build -t distcomm .                              && docker run --rm distcomm
# docker build -t distcomm:gpu --build-arg CUDA=13 .      && docker run --rm --gpus all distcomm:gpu distcomm doctor

# Any Debian or Ubuntu image whose python3 is 3.11 or later.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make python3-dev python3-venv
COPY . /src
# 12 or 13 adds CuPy, CUDA's libraries and NCCL. The driver comes from the host.
ARG CUDA=
RUN python3 -m venv /opt/distcomm \
    && /opt/distcomm/bin/pip install --no-cache-dir "/src[mpich,examples${CUDA:+,cuda$CUDA}]" \
        ${CUDA:+"cupy-cuda${CUDA}x[ctk]" "nvidia-nccl-cu$CUDA"}

FROM python
RUN useradd --create-home --uid 10001 distcomm
COPY --from=build /opt/distcomm /opt/distcomm
ENV PATH=/opt/distcomm/bin:$PATH
USER distcomm
WORKDIR /home/distcomm
COPY --chown=distcomm configs configs
COPY --chown=distcomm examples examples
CMD ["sh", "-c", "distcomm run -n 2 examples/digits.py && exec distcomm bench --quick"]
