// The page and its filters live in the address, after the #: `#/jobs?status=failed&q=bert`.

export function current() {
  const [, route, query = ""] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { segments: route.split("/").filter(Boolean).map(decoded), params: new URLSearchParams(query) };
}

export function param(name) {
  return current().params.get(name) ?? "";
}

export function link(segments, params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return `#/${segments.map(encodeURIComponent).join("/")}${query && `?${query}`}`;
}

/** This page with some filters changed, at the start of its list. An empty value removes one. */
export function changed(filters) {
  const { segments, params } = current();
  return link(segments, { ...Object.fromEntries(params), page: "", ...filters });
}

/** Changes the address without a history entry, as typing in a filter should. */
export function replace(filters) {
  location.replace(changed(filters));
}

function decoded(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}
