# A controller that keeps its run across restarts. Hosts join it with `flodl run --controller`.
#   FLODL_SALT=... WORLD_SIZE=4 docker compose up
services:
  controller:
    build: ..
    command: [controller, --world-size, "${WORLD_SIZE:?}", --state, /var/lib/flodl]
    environment:
      FLODL_SALT: "${FLODL_SALT:?}"
    ports: ["1337:1337"]
    volumes: ["state:/var/lib/flodl"]
    restart: unless-stopped

volumes:
  state:
