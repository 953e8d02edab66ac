"""The client of SGLang's HTTP protocol, SGLang's launch, and a server of our own that speaks the same."""
