FROM python:3.11-slim-bookworm AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# The cache folder exists in the image so that a volume mounted there belongs to this user.
RUN useradd --create-home --uid 1000 baton && install -d -o baton -g baton /home/baton/.cache
WORKDIR /opt/baton
COPY pyproject.toml constraints.txt README.md ./
COPY api api
COPY cli cli
COPY shared shared
COPY worker worker
ENTRYPOINT ["baton"]

FROM base AS api
# Only a gateway sends traces, and only if the OTEL_* variables ask for them.
RUN pip install --constraint constraints.txt '.[otel]'
USER 1000
WORKDIR /home/baton
EXPOSE 8000
CMD ["api", "--host", "0.0.0.0"]

FROM base AS worker
# The kernels are compiled at first start, for the processor or GPU that the container lands on. Triton needs gcc too.
ENV TRITON_CACHE_DIR=/home/baton/.cache/triton
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint constraints.txt '.[worker,quantize]'
# For models that hear, speak or draw: --build-arg EXTRAS=speech,images
ARG EXTRAS=worker
RUN pip install --constraint constraints.txt ".[$EXTRAS]"
USER 1000
WORKDIR /home/baton
CMD ["worker", "HuggingFaceTB/SmolLM2-360M-Instruct"]
