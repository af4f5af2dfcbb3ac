"""What `backlog=` adds to a stream: readings of the queue, and a look at those who take from it."""
