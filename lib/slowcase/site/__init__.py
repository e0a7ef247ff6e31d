"""The folder of HTML pages that runs leave behind. Every page opens offline.

`pages` turns a finished run into its page, from the files in templates/, and `outline` gives that page its
anchors and CSV links. `summaries` holds what is known of a run without opening its page. From summaries,
`index` writes the front page, `across` the section that sets a run beside other recordings, and `sweep` the
overview of a sweep. `ownership` keeps slowcase from replacing a file that it did not write, and two notebooks
from sharing a page.
"""
