"""Between text and token ids. All state here follows from the job and the ids so far, so any worker can rebuild it."""
