# From the repository's root: docker build -f deploy/Dockerfile -t embedstream .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/venv
WORKDIR /src
COPY constraints.txt ./
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PIP_CONSTRAINT=/src/constraints.txt \
    PIP_BUILD_CONSTRAINT=/src/constraints.txt
# PyPI's torch brings gigabytes of CUDA libraries with it.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# PyTorch's indexes have few versions of torch's dependencies, so the next install takes them from PyPI.
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch
COPY LICENSE README.md hatch_build.py pyproject.toml ./
COPY worker worker
RUN pip install ".[onnx,aws,otel,parquet,postgres,qdrant,registry]"
# pip succeeds even if the C kernels do not compile, so check that the image has them.
RUN python -c "from embedstream.backends.native.kernels import load_kernels; load_kernels()"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home embedstream && install -d -o 10001 -g 10001 /models
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/models \
    EMBEDSTREAM_METRICS_PORT=9400
USER 10001:10001
VOLUME /models
EXPOSE 9400
HEALTHCHECK --timeout=10s --start-period=30s \
    CMD python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$EMBEDSTREAM_METRICS_PORT/healthz')"
ENTRYPOINT ["embedstream"]
CMD ["run"]
