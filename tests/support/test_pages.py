import pytest

from tests.support.pages import run_page

PAGE = """
```bash
WORD=kept
cat  # It must not swallow the blocks to come.
```
```python
number = 6
```
```json file=data/seven.json
7
```
```bash norun
false
```
```
Some output.
```
1. In a list:

   ```python
   print(number * int(open("data/seven.json").read()))
   ```

```bash
echo "$WORD $GIVEN"
```
"""


def run(text, folder):
    (folder / "page.md").write_text(text)
    return run_page(folder / "page.md", folder, {"GIVEN": "given"})


def test_blocks_run_in_order_and_keep_their_state(tmp_path):
    assert run(PAGE, tmp_path) == ("42\nkept given\n", "")


@pytest.mark.parametrize(
    "block",
    ["bash\nfalse\ntrue", "bash\nfalse | cat", "bash\necho $UNSET", "python\n1 / 0", "bash skip"],
)
def test_a_failure_names_its_block(block, tmp_path):
    with pytest.raises(AssertionError, match=r"page\.md:2 "):
        run(f"Text.\n```{block}\n```\n", tmp_path)
