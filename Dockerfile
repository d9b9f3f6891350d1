# docker build -t tsubu .                           serves a bundle, with no PyTorch
# docker build -t tsubu-export --target export .    builds one
# Give both the same BACKEND: cpu, gpu, rtx or tensorrt. docs/serving.md has the commands to run them.
ARG BACKEND=cpu

FROM python:3.14-slim AS base
ENV PATH=/opt/tsubu/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/tsubu
# `docker run --user` may name a user that the image lacks, who still needs a name, a home and these folders.
ENV USER=tsubu HOME=/cache
RUN useradd --uid 10001 --no-create-home tsubu && install -d -m 1777 /cache /app /app/engines
WORKDIR /app

FROM base AS export
ARG BACKEND
RUN --mount=target=/src pip install "/src[export,${BACKEND}]"
USER 10001
ENTRYPOINT ["tsubu-export"]

FROM base AS runtime
ARG BACKEND
RUN --mount=target=/src pip install "/src[serve,${BACKEND}]"
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tsubu-serve", "--host", "0.0.0.0"]
