# Targets: cpu (the default) and cuda.
FROM python:3.14-slim-trixie AS build
ENV VIRTUAL_ENV=/opt/mcif UV_CONSTRAINT=constraints.txt UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY constraints.txt .
# Unlike pip, uv omits pyjpegls as pyproject.toml specifies, so no compiler is needed. constraints.txt pins the versions.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt uv && uv venv "$VIRTUAL_ENV"
COPY . .

FROM build AS build-cpu
# The CPU build of ONNX Runtime is a tenth of the size.
RUN echo onnxruntime-gpu > excludes.txt && uv pip install --excludes excludes.txt . onnxruntime==1.32.0

FROM build AS build-cuda
RUN uv pip install ".[gpu]"

FROM python:3.14-slim-trixie AS runtime
RUN useradd --no-log-init --uid 10001 --create-home mcif && install --directory --owner mcif --mode 700 /data
# OpenBLAS ignores a CPU quota, and would start a thread for each core of the host.
ENV PATH=/opt/mcif/bin:$PATH MCIF_DATA_DIR=/data/mcif MCIF_HOST=0.0.0.0 OPENBLAS_NUM_THREADS=1
USER 10001
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["mcif"]
CMD ["serve"]

FROM runtime AS cuda
ENV MCIF_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/mcif /opt/mcif

FROM runtime AS cpu
COPY --from=build-cpu /opt/mcif /opt/mcif
