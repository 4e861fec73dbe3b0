# Either daemon, without torch:  docker build --tag flodl .
# A rank, with torch:            docker build --tag flodl-rank --target rank .
FROM python:3.12-slim AS build
RUN python -m venv /opt/flodl
COPY pyproject.toml README.md /src/
COPY flodl_py /src/flodl_py
RUN /opt/flodl/bin/pip install --no-cache-dir /src

FROM python:3.12-slim AS base
# A new volume takes the owner of the folder that it covers.
RUN groupadd --gid 10001 flodl \
    && useradd --uid 10001 --gid flodl --create-home flodl \
    && install --directory --owner flodl --group flodl /var/lib/flodl
COPY --from=build /opt/flodl /opt/flodl
ENV PATH=/opt/flodl/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS rank
# For torch.compile, which builds C++ on the CPU, and C around its kernels on a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# The one folder that a read-only container can write to, for checkpoints and compiled kernels.
ENV TMPDIR=/tmp TRITON_CACHE_DIR=/tmp/triton
# What pip is asked for, such as a version and the index of the builds without CUDA.
ARG TORCH=torch
RUN pip install --no-cache-dir $TORCH
WORKDIR /app
COPY examples/train_lm.py /app/
USER 10001:10001
CMD ["python", "train_lm.py"]

# The last stage is the default target.
FROM base AS daemon
COPY deploy/healthcheck.py /opt/flodl/
# Move the status server with this variable and not with --status, so that the check follows it.
ENV FLODL_STATUS=127.0.0.1:1339
# A number, because Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
EXPOSE 1337
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "/opt/flodl/healthcheck.py"]
ENTRYPOINT ["flodl"]
CMD ["--help"]
