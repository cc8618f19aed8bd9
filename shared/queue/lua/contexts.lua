-- For a gateway's copy of the contexts.
return {read_contexts()}
