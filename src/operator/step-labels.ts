import type { KeyId } from '../core/storage/store.js'

const MOST_LABELS_FOR_A_ROUTE = 50
const UUID = /[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}/gi
const WORD = /[^-_ .:/]+/g

/** Step names as metric labels. A name may be generated, and each new label is a series that Prometheus must keep. */
export class StepLabels {
  private readonly byRoute = new Map<string, Set<string>>()

  labelOf(route: string, step: string, id: KeyId): string {
    const known = this.byRoute.get(route) ?? new Set()
    this.byRoute.set(route, known)
    const label = withoutIds(step, id)
    if (known.size < MOST_LABELS_FOR_A_ROUTE) known.add(label)
    return known.has(label) ? label : '(other)'
  }
}

/** `transfer-17` and `transfer-18` are both `transfer-*`. */
function withoutIds(step: string, { key, tenant }: KeyId): string {
  return [key, tenant]
    .reduce(withoutWords, step)
    .replace(UUID, '*')
    .replace(WORD, (word) => (/^\p{L}+$/u.test(word) ? word : `${/^\p{L}{3,}(?=\d+$)/u.exec(word)?.[0] ?? ''}*`))
    .replace(/\*([-_ .:/]+\*)+/g, '*')
}

/** Hides `text` where it is some of the words of a longer name. The key `k` leaves the step `book` as it is. */
function withoutWords(name: string, text: string): string {
  if (name === text || !name.includes(text)) return name
  const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')
  return name.replace(new RegExp(`(?<!\\p{L})${escaped}(?!\\p{L})`, 'gu'), '*')
}
