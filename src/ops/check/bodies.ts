/** Variations of the sample body, made on its text so that no number is rounded. */
import { isJson, membersOf, objectOf } from '../../fingerprint/json-text.js'

const DEEPEST = 32

/** The source text of each plain value, by its JSON pointer. Text that is not JSON is one value. */
export function leavesOf(text: string): Map<string, string> {
  const leaves = new Map<string, string>()
  const walk = (source: string, pointer: string, depth: number): void => {
    if (!/^[{[]/.test(source) || depth === DEEPEST) leaves.set(pointer, source)
    else for (const member of membersOf(source)) walk(member.source, below(pointer, member.name), depth + 1)
  }
  if (isJson(text)) walk(text.trim(), '', 0)
  else leaves.set('', text)
  return leaves
}

/** The same value, with each object's members in reverse order and other white space. */
export function reordered(json: string): string {
  return rebuild(json.trim(), '', true, (source) => source).replace(/^[{[]?/, '$&  ')
}

/** With 1 added to the amount. Undefined if there is no such number. */
export function withOtherAmount(
  json: string,
  given: string | undefined,
): { pointer: string; body: string } | undefined {
  const numbers = [...leavesOf(json)].filter(([, source]) => /^"?\d+(\.\d+)?"?$/.test(source))
  // Only a number that is named like an amount is changed. Another might be an account, and the request is real.
  const [pointer] =
    numbers.find(([at]) => (given ? at === given : /amount|monto|importe|valor|total|price/i.test(at))) ?? []
  if (pointer === undefined) return undefined
  const change = (source: string, at: string): string =>
    at === pointer ? source.replace(/\d+/, (digits) => `${BigInt(digits) + 1n}`) : source
  return { pointer, body: rebuild(json.trim(), '', false, change) }
}

function rebuild(
  source: string,
  pointer: string,
  reverse: boolean,
  change: (source: string, pointer: string) => string,
): string {
  if (!/^[{[]/.test(source)) return change(source, pointer)
  const members = Array.from(membersOf(source), ({ name, source }) => ({
    name,
    source: rebuild(source, below(pointer, name), reverse, change),
  }))
  if (source.startsWith('[')) return `[${members.map((member) => member.source).join(',')}]`
  return objectOf(reverse ? members.reverse() : members)
}

function below(pointer: string, name: string): string {
  return `${pointer}/${name.replaceAll('~', '~0').replaceAll('/', '~1')}`
}
