# docs/fleet.md says how to apply these.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources: [redis.yaml, gateway.yaml, batch-worker.yaml, worker.yaml, scaler.yaml]
# The Dockerfile's two targets. Set newName to where you have pushed each.
images:
  - {name: baton-api, newName: registry.example/baton-api, newTag: latest}
  - {name: baton-worker, newName: registry.example/baton-worker, newTag: latest}
# The gateway knows these models from the start, so a request for one waits in its stream, where the scaler sees it.
configMapGenerator:
  - name: baton-models
    files: [models/smol.yaml]
