"""What `embedstream demo` needs beside the product itself: texts, a child worker and a search."""
