"""Every open request with all its tokens so far, which makes the ranks disposable."""
