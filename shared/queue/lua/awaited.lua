-- The contexts that jobs are worth waiting for, for a gateway's copy.
return awaited_contexts()
