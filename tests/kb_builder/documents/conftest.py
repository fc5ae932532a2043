from tests.support.document_fixtures import (  # noqa: F401
    add_documents,
    document_directory,
    list_passage_texts,
    scorer,
    write_file,
)
