// For test_built_site.py: show another page's article, and name what is wider than its room.
// All pages have the same frame, and loading that anew for each would take minutes.
const [address, mayScroll, done] = arguments;
const textAt = async (url) => (await fetch(url)).text();
const nextFrame = () => new Promise(requestAnimationFrame);

function scrolls(part) {
  const mayOverflow = /auto|scroll/.test(getComputedStyle(part).overflowX);
  const isWider = part.scrollWidth > part.clientWidth + 1;
  return isWider && (mayOverflow || part === document.documentElement) && !part.matches(mayScroll);
}

(async () => {
  history.replaceState(null, "", address);
  const [html] = (await textAt(address)).match(/<article[^]*<\/article>/);
  const article = document.createRange().createContextualFragment(html); // Its scripts will run.
  article.querySelectorAll("details").forEach((fold) => (fold.open = true));
  document.querySelector("article").replaceWith(article);
  new Function(await textAt("/_static/narrow.js"))();
  await Promise.all([...document.querySelectorAll("article img")].map((image) => image.decode()));
  for (let frame = 0; frame < 3; frame++) await nextFrame();

  const frames = [document.documentElement, document.querySelector(".bd-article-container")];
  const parts = [...frames, ...document.querySelectorAll("article :is(div, pre, table)")];
  return parts.filter(scrolls).map((part) => `${part.className}: ${part.textContent.slice(0, 60)}`);
})().then(done, (error) => done([`${error}`]));
