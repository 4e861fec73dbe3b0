# Either daemon, without torch: docker run IMAGE controller --world-size 4
FROM python:3.12-slim
COPY pyproject.toml README.md /src/
COPY flodl_py /src/flodl_py
RUN pip install --no-cache-dir /src \
    && useradd --create-home flodl \
    && install --directory --owner flodl /var/lib/flodl
USER flodl
ENTRYPOINT ["flodl"]
