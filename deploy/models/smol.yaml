name: smol
source: HuggingFaceTB/SmolLM2-360M-Instruct
