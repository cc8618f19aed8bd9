-- Brings a gateway's copy of the contexts and Redis's into step.
restore_contexts()
return {read_contexts()}
