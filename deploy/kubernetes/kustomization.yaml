# (umask 077; openssl rand -hex 16 > salt)
# kubectl apply --kustomize .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - controller.yaml
  - standby.yaml
  - ranks.yaml

# Where you pushed the Dockerfile's two images.
images:
  - name: flodl
    newName: registry.example/flodl
  - name: flodl-rank
    newName: registry.example/flodl-rank

# There is no built-in salt: without the file, nothing is applied.
secretGenerator:
  - name: flodl-salt
    files: [salt]
generatorOptions:
  disableNameSuffixHash: true
