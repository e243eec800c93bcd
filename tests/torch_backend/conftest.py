def pytest_ignore_collect(collection_path, config):
    """`on_ranks/` is for the jobs that test_backend_jobs.py starts."""
    if collection_path.name == "on_ranks" and not config.getoption("with_mpi"):
        return True
