FROM python:3.14-slim AS build
RUN python -m venv /opt/treeshot
COPY requirements/runtime.txt /src/requirements/
RUN /opt/treeshot/bin/pip install --no-cache-dir --require-hashes --requirement /src/requirements/runtime.txt
COPY . /src
RUN /opt/treeshot/bin/pip install --no-cache-dir --no-deps /src

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home treeshot && install -d -o treeshot /data
COPY --from=build /opt/treeshot /opt/treeshot
# Listening beyond loopback needs a key, so the container also needs TREESHOT_API_KEY or TREESHOT_KEYS.
ENV PATH=/opt/treeshot/bin:$PATH TREESHOT_HOST=0.0.0.0 TREESHOT_DATA_DIR=/data HF_HOME=/data/models
USER 10001
VOLUME /data
EXPOSE 8787
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8787/ready')"]
ENTRYPOINT ["treeshot"]
CMD ["serve"]
