"""One file per framework. Each imports its framework, and nothing else imports them."""
