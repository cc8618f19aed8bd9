name: smol
source: HuggingFaceTB/SmolLM2-360M-Instruct
worker:
  # A commit, so that a pod that starts next month loads the same weights as those that run now.
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
