# A controller and two hosts, each a relay and a rank that trains examples/train_lm.py. The
# relays stand by for the controller. For GPUs, add compose.gpu.yaml.
#
#   (umask 077; echo "FLODL_SALT=$(openssl rand -hex 16)" > .env)
#   docker compose up --build
#
# The status page is at http://127.0.0.1:1339.

x-salt: &salt
  FLODL_SALT: "${FLODL_SALT:?set it to the output of openssl rand -hex 16}"

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-relay: &relay
  <<: *confined
  build: ..
  environment: *salt
  # 12 MiB and the largest result. With less, the ranks' payloads go over a socket.
  shm_size: 1gb
  # Any order of starting works. This is for stopping: ranks first, and the controller last.
  depends_on: [controller]
  restart: unless-stopped

x-rank: &rank
  <<: *confined
  build:
    context: ..
    target: rank
    args:
      TORCH: "${TORCH:-torch}"
  command: [python, train_lm.py, --epochs, "${EPOCHS:-3}"]
  environment:
    <<: *salt
    FLODL_RELAY: 127.0.0.1:1341
    FLODL_RUN: "${FLODL_RUN:-default}"
    OMP_NUM_THREADS: "${OMP_NUM_THREADS:-1}" # the ranks share this machine's cores
  init: true # as process 1, Python would ignore SIGTERM until it trains
  shm_size: 1gb # for a DataLoader's workers
  stop_grace_period: 2m # to finish the window and upload a checkpoint
  restart: on-failure:3

services:
  controller:
    <<: *confined
    build: ..
    command: [controller, --world-size, "${WORLD_SIZE:-2}", --state, /var/lib/flodl]
    environment:
      <<: *salt
      FLODL_STATUS: 0.0.0.0:1339
    ports:
      - "1337:1337" # for other machines' relays
      - "127.0.0.1:1339:1339" # the status server has no authentication
    volumes: ["flodl-state:/var/lib/flodl"]
    restart: unless-stopped

  north:
    <<: *relay
    command: [relay, --controller, "controller:1337", --name, north, --state, /var/lib/flodl]
    volumes: ["north-state:/var/lib/flodl"]

  north-rank:
    <<: *rank
    network_mode: service:north
    volumes: ["north-tmp:/tmp"] # on a disk, since a checkpoint is copied there on its way
    depends_on: [north]

  south:
    <<: *relay
    command: [relay, --controller, "controller:1337", --name, south, --state, /var/lib/flodl]
    volumes: ["south-state:/var/lib/flodl"]

  south-rank:
    <<: *rank
    network_mode: service:south
    volumes: ["south-tmp:/tmp"]
    depends_on: [south]

volumes:
  flodl-state:
  north-state:
  south-state:
  north-tmp:
  south-tmp:
