"""All that the engine knows of other libraries' live objects, one module for each library.

The core reaches these modules only through `engine.libraries` and the registries. They get their library when
they are called, so importing one imports no library. Other trainers' files are read in
`engine.checkpoint.foreign`.
"""
