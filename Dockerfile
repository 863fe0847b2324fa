# docker build -t anyreel .
# docker run --gpus all -p 8000:8000 -v anyreel:/data -e ANYREEL_API_KEY=... anyreel serve --host 0.0.0.0 --model demo
# For hardware other than NVIDIA's or a CPU, pass the vendor's PyTorch image as --build-arg BASE=...
ARG BASE=python:3.12-slim

FROM python:3.12 AS wheel
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheel -C cmake.define.ANYREEL_REQUIRE_KERNELS=ON .

FROM ${BASE}
# Triton and torch.compile build small programs as they run.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(ls /wheel/*.whl)[gguf,serve]"
RUN useradd --create-home anyreel && install -d -o anyreel /data
USER anyreel
ENV HF_HOME=/data/hub ANYREEL_CACHE=/data/cache HF_HUB_DISABLE_TELEMETRY=1
VOLUME /data
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["anyreel"]
CMD ["--help"]
