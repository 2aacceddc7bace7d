// Two changes to Sphinx's search.

// Sphinx finds a heading only if it holds the whole query. A pasted error message has more words
// than its heading, such as a tensor's shape. So headings are ranked by the words that they share.
const searchPages = Search.performTermsSearch;
Search.performTermsSearch = (words, excluded) => {
  const { alltitles, docnames, filenames, titles } = Search._index;
  const results = searchPages(words, excluded);
  for (const [heading, places] of Object.entries(alltitles)) {
    const own = wordsOf(heading);
    const shared = [...own].filter((word) => words.has(word)).length;
    if (shared < 2 || (shared < words.size && shared < 0.7 * own.size)) continue;
    // Sphinx's own scores for a page end at Scorer.title.
    const score = Scorer.title * (1 + shared / own.size + shared / words.size);
    for (const [page, id] of places) {
      const title = id ? `${titles[page]} > ${heading}` : heading;
      const anchor = id ? `#${id}` : "";
      results.push([docnames[page], title, anchor, null, score, filenames[page], "title"]);
    }
  }
  return results;
};

// The words of a heading as Sphinx reads those of a query: as stems, and without "the" or "is".
function wordsOf(text) {
  const stemmer = new Stemmer();
  const common = new Set(stopwords);
  const words = splitQuery(text.toLowerCase()).filter((w) => !common.has(w) && !/^\d+$/.test(w));
  return new Set(words.map((word) => stemmer.stemWord(word)));
}

// Hints and answers are not in the index. They must not show in a result's excerpt either.
Search.htmlToText = (html, anchor) => {
  const page = new DOMParser().parseFromString(html, "text/html");
  page.querySelectorAll(".no-search, .headerlink, script, style").forEach((part) => part.remove());
  const place = (anchor && page.getElementById(anchor.slice(1))) || page.querySelector("article");
  return place?.textContent ?? "";
};
