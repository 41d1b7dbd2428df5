/**
 * One spelling for each JSON value, for hashing. It parses the text itself because `JSON.parse` rounds numbers
 * and hides repeated names, so that different payments would look alike.
 */
import { sha256 } from './hash.js'
import type { Ignored } from './ignored.js'

export class NestingError extends RangeError {
  override readonly name = 'NestingError'
}

/** Undefined for text that is not JSON, or that repeats a name. */
export function canonicalJson(text: string, maxDepth: number, ignored?: Ignored): string | undefined {
  const parser = new Parser(text, maxDepth)
  const canonical = parser.value(0, ignored?.size ? ignored : undefined)
  return parser.atEnd() ? canonical : undefined
}

/** The same spelling for a parsed value. What JSON would lose in silence is kept apart or refused. */
export function canonicalValue(value: unknown, maxDepth: number, ignored?: Ignored): string {
  if (value === null || value === undefined) return 'null'
  if (typeof value === 'string' || typeof value === 'boolean') return JSON.stringify(value)
  if (typeof value === 'bigint' || typeof value === 'number') return new Parser(`${value}`, 0).number() ?? `${value}`
  if (typeof value !== 'object') throw new TypeError(`A ${typeof value} cannot be compared between retries`)
  if (value instanceof Uint8Array) return `bytes(${sha256(value)})`
  if (maxDepth === 0) throw new NestingError('The value is nested too deeply, or contains itself')
  if ('toJSON' in value && typeof value.toJSON === 'function') {
    return canonicalValue(value.toJSON(), maxDepth - 1, ignored)
  }
  const child = (name: string, item: unknown): string => {
    const below = ignored?.get(name)
    return below === true ? '' : canonicalValue(item, maxDepth - 1, below)
  }
  if (Array.isArray(value))
    return `${Array.from(value).reduce((all, item, at) => append(all, child(`${at}`, item)), '[')}]`
  // An instance may have private fields, and two that differ only there would look alike.
  const prototype = Object.getPrototypeOf(value)
  if (prototype && Object.getPrototypeOf(prototype) && prototype.constructor) {
    throw new TypeError(
      `A ${prototype.constructor.name} cannot be compared between retries: pass plain data, or give it toJSON`,
    )
  }
  const members = Object.entries(value).filter(([, item]) => item !== undefined)
  return joinMembers(
    members.map(([name, item]) => ({ name: JSON.stringify(name), value: child(name, item) })),
  ) as string
}

/** Where the string that opens at `start` ends, past its quote; 0 if it never does. */
export function endOfString(text: string, start: number): number {
  for (let at = start + 1; at < text.length; at++) {
    const code = text.charCodeAt(at)
    if (code === QUOTE) return at + 1
    if (code === BACKSLASH) at++
  }
  return 0
}

const [QUOTE, BACKSLASH, ZERO] = [0x22, 0x5c, 0x30]
const NUMBER = /(-?)(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?/y

/** A long stretch is folded into its hash, so memory stays near the size of the input however it nests. */
function append(all: string, item: string): string {
  const longer = `${all}${item},`
  return longer.length > 4096 ? `#${sha256(longer)}` : longer
}

/** An ignored member has an empty value. */
interface Member {
  readonly name: string
  readonly value: string
}

/** Undefined if a name is repeated. */
function joinMembers(members: Member[]): string | undefined {
  let all = '{'
  let previous = ''
  for (const { name, value } of members.sort(byName)) {
    if (name === previous) return undefined
    if (value) all = append(all, `${name}:${value}`)
    previous = name
  }
  return `${all}}`
}

function byName(a: Member, b: Member): number {
  return a.name < b.name ? -1 : Number(a.name > b.name)
}

/** Each method returns the canonical text of what it read, or undefined where the input is not JSON. */
class Parser {
  private at = 0

  constructor(
    private readonly text: string,
    private readonly maxDepth: number,
  ) {}

  atEnd(): boolean {
    return this.peek() === undefined
  }

  value(depth: number, ignored: Ignored | true | undefined): string | undefined {
    if (ignored === true) return this.value(depth, undefined) && ''
    const first = this.peek()
    if (first === '"') return this.string()
    if (first !== '{' && first !== '[') return this.number() ?? this.word()
    if (depth === this.maxDepth) throw new NestingError(`The JSON is nested more than ${depth} levels deep`)
    this.at++
    return first === '{' ? this.object(depth + 1, ignored) : this.array(depth + 1, ignored)
  }

  /** Significant digits and a power of ten: 5000, 5000.0 and 5e3 all give `5e3`. */
  number(): string | undefined {
    NUMBER.lastIndex = this.at
    const match = NUMBER.exec(this.text)
    if (!match) return undefined
    this.at = NUMBER.lastIndex
    const fraction = match[3] ?? ''
    const exponent = Number(match[4] ?? 0)
    const digits = match[2] + fraction
    let start = 0
    let end = digits.length
    while (digits.charCodeAt(start) === ZERO) start++
    if (start === end) return '0'
    while (digits.charCodeAt(end - 1) === ZERO) end--
    // An exponent too long to add to exactly is compared as it was spelled.
    if (Math.abs(exponent) > 1e15) return `~${match[0]}`
    return `${match[1]}${digits.slice(start, end)}e${exponent - fraction.length + digits.length - end}`
  }

  private object(depth: number, ignored: Ignored | undefined): string | undefined {
    const members: Member[] = []
    if (this.take('}')) return '{}'
    do {
      const name = this.peek() === '"' ? this.string() : undefined
      if (name === undefined || !this.take(':')) return undefined
      const value = this.value(depth, ignored?.get(JSON.parse(name)))
      if (value === undefined) return undefined
      members.push({ name, value })
    } while (this.take(','))
    return this.take('}') ? joinMembers(members) : undefined
  }

  private array(depth: number, ignored: Ignored | undefined): string | undefined {
    let all = '['
    let index = 0
    if (this.take(']')) return '[]'
    do {
      const item = this.value(depth, ignored?.get(`${index++}`))
      if (item === undefined) return undefined
      all = append(all, item)
    } while (this.take(','))
    return this.take(']') ? `${all}]` : undefined
  }

  private string(): string | undefined {
    const { text, at: start } = this
    let at = start + 1
    let code = text.charCodeAt(at)
    while (code >= 0x20 && code !== QUOTE && code !== BACKSLASH) code = text.charCodeAt(++at)
    this.at = code === QUOTE ? at + 1 : endOfString(text, start)
    const spelled = text.slice(start, this.at)
    try {
      // Writing it again escapes lone surrogates, which UTF-8 would make all alike.
      return code === QUOTE ? spelled : JSON.stringify(JSON.parse(spelled))
    } catch {
      return undefined
    }
  }

  private word(): string | undefined {
    const word = ['true', 'false', 'null'].find((candidate) => this.text.startsWith(candidate, this.at))
    this.at += word?.length ?? 0
    return word
  }

  private take(character: string): boolean {
    const found = this.peek() === character
    if (found) this.at++
    return found
  }

  private peek(): string | undefined {
    let next = this.text[this.at]
    while (next === ' ' || next === '\n' || next === '\r' || next === '\t') next = this.text[++this.at]
    return next
  }
}
