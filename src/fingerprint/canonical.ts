/**
 * One spelling for each JSON value, and its hash. It parses the text itself because `JSON.parse` rounds numbers
 * and hides repeated names, so that different payments would look alike.
 */
import { hash } from 'node:crypto'
import type { Ignored } from './ignored.js'
import { atOnce, type Paced, STRETCH } from './paced.js'

export function sha256(data: string | Uint8Array): string {
  return hash('sha256', data, 'hex')
}

/** 160 bits of SHA-256. It is only ever compared within one tenant's one key. */
export function fingerprintOf(canonical: string): string {
  return sha256(canonical).slice(0, 40)
}

export class NestingError extends RangeError {
  override readonly name = 'NestingError'
}

/** Undefined for text that is not JSON, or that repeats a name. */
export function spellJson(text: string, maxDepth: number, ignored?: Ignored): Paced<string | undefined> {
  return new Parser(text, maxDepth).whole(ignored?.size ? ignored : undefined)
}

/** Whether the text is JSON that nests no deeper than the limit. A name may be repeated. */
export function* checkJson(text: string, maxDepth: number): Paced<boolean> {
  try {
    return (yield* new Parser(text, maxDepth, true).whole(undefined)) !== undefined
  } catch (error) {
    if (error instanceof NestingError) return false
    throw error
  }
}

/** The same spelling for a parsed value. What JSON would lose in silence is kept apart or refused. */
export function canonicalValue(value: unknown, maxDepth: number, ignored?: Ignored): string {
  return spellScalar(value) ?? atOnce(spellValue(value, maxDepth, ignored))
}

export function* spellValue(given: unknown, maxDepth: number, ignored?: Ignored, seen = { items: 0 }): Paced<string> {
  const scalar = spellScalar(given)
  if (scalar !== undefined) return scalar
  const value = given as Record<string, unknown>
  if (maxDepth === 0) throw new NestingError('The value is nested too deeply, or contains itself')
  if (typeof value.toJSON === 'function') return yield* spellValue(value.toJSON(), maxDepth - 1, ignored, seen)

  const members = Array.isArray(value) ? undefined : new Members()
  if (members) refuseInstance(value)
  let items = '['
  for (const name of Array.isArray(value) ? value.keys() : Object.keys(value)) {
    if (++seen.items % STRETCH.items === 0) yield
    const item = value[name]
    if (members && item === undefined) continue
    const below = ignored?.get(`${name}`)
    const spelled = below === true ? '' : (spellScalar(item) ?? (yield* spellValue(item, maxDepth - 1, below, seen)))
    if (members) members.add(JSON.stringify(name), spelled)
    else items = append(items, spelled)
  }
  return members ? ((yield* members.spell()) as string) : `${items}]`
}

/** Undefined for an array or an object. */
function spellScalar(value: unknown): string | undefined {
  if (value === null || value === undefined) return 'null'
  if (typeof value === 'string' || typeof value === 'boolean') return JSON.stringify(value)
  if (typeof value === 'bigint' || typeof value === 'number') return new Parser(`${value}`, 0).number() ?? `${value}`
  if (typeof value !== 'object') throw new TypeError(`A ${typeof value} cannot be compared between retries`)
  return value instanceof Uint8Array ? `bytes(${sha256(value)})` : undefined
}

/** An instance may have private fields, and two that differ only there would look alike. */
function refuseInstance(value: object): void {
  const prototype = Object.getPrototypeOf(value)
  if (prototype && Object.getPrototypeOf(prototype) && prototype.constructor) {
    throw new TypeError(
      `A ${prototype.constructor.name} cannot be compared between retries: pass plain data, or give it toJSON`,
    )
  }
}

const [END, SPACE, QUOTE, ZERO, OPEN_BRACKET, BACKSLASH, OPEN_BRACE] = [-1, 0x20, 0x22, 0x30, 0x5b, 0x5c, 0x7b]
const NUMBER = /(-?)(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?/y

/** Each method returns the canonical text of what it read, or undefined where the input is not JSON. */
class Parser {
  private at = 0
  private nextStop: number = STRETCH.characters

  /** A parser that only checks keeps no members, so what it returns is no spelling. */
  constructor(
    private readonly text: string,
    private readonly maxDepth: number,
    private readonly onlyChecks = false,
  ) {}

  *whole(ignored: Ignored | undefined): Paced<string | undefined> {
    const canonical = this.atContainer() ? yield* this.container(0, ignored) : this.scalar()
    return this.peek() === END ? canonical : undefined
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

  private atContainer(): boolean {
    const first = this.peek()
    return first === OPEN_BRACE || first === OPEN_BRACKET
  }

  private scalar(): string | undefined {
    return this.peek() === QUOTE ? this.string() : (this.number() ?? this.word())
  }

  private container(depth: number, ignored: Ignored | true | undefined): Paced<string | undefined> {
    if (depth === this.maxDepth) throw new NestingError(`The JSON is nested more than ${depth} levels deep`)
    const below = ignored === true ? undefined : ignored
    return this.text[this.at++] === '{' ? this.object(depth + 1, below) : this.array(depth + 1, below)
  }

  private *object(depth: number, ignored: Ignored | undefined): Paced<string | undefined> {
    if (this.take('}')) return '{}'
    const members = new Members()
    do {
      const name = this.peek() === QUOTE ? this.string() : undefined
      if (name === undefined || !this.take(':')) return undefined
      const below = ignored?.get(name.includes('\\') ? JSON.parse(name) : name.slice(1, -1))
      const value = this.atContainer() ? yield* this.container(depth, below) : this.scalar()
      if (value === undefined) return undefined
      if (!this.onlyChecks) members.add(name, below === true ? '' : value)
      if (this.isTimeToStop()) yield
    } while (this.take(','))
    if (!this.take('}')) return undefined
    return members.isFew ? members.spellFew() : yield* members.spell()
  }

  private *array(depth: number, ignored: Ignored | undefined): Paced<string | undefined> {
    let all = '['
    let index = 0
    if (this.take(']')) return '[]'
    do {
      const below = ignored?.get(`${index++}`)
      const item = this.atContainer() ? yield* this.container(depth, below) : this.scalar()
      if (item === undefined) return undefined
      if (!this.onlyChecks) all = append(all, below === true ? '' : item)
      if (this.isTimeToStop()) yield
    } while (this.take(','))
    return this.take(']') ? `${all}]` : undefined
  }

  private isTimeToStop(): boolean {
    if (this.at < this.nextStop) return false
    this.nextStop = this.at + STRETCH.characters
    return true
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
    const found = this.peek() === character.charCodeAt(0)
    if (found) this.at++
    return found
  }

  /** The code of the next character that is not white space. Reading past the end would make V8 take a slower way. */
  private peek(): number {
    for (const { text } = this; this.at < text.length; this.at++) {
      const code = text.charCodeAt(this.at)
      if (code > SPACE || (code !== SPACE && code !== 0x0a && code !== 0x0d && code !== 0x09)) return code
    }
    return END
  }
}

/** So many are kept in order as they come, with their names apart. For a usual object that is quicker than sorting lines. */
const FEW = 16

/** A long stretch is folded into its hash, so memory stays near the size of the input however it nests. */
function append(all: string, item: string): string {
  const longer = `${all}${item},`
  return longer.length > 4096 ? `#${sha256(longer)}` : longer
}

/** Where the string that opens at `start` ends, past its quote; 0 if it never does. */
export function endOfString(text: string, start: number): number {
  for (let at = start + 1; at < text.length; at++) {
    if (text[at] === '"') return at + 1
    if (text[at] === '\\') at++
  }
  return 0
}

/** The members of one object, to be spelled in the order of their quoted names. */
class Members {
  private readonly names: string[] = []
  private readonly values: string[] = []
  /** Each line is `"name":value`. No quoted name is the start of another, so the lines sort as their names do. */
  private many: SortedLines | undefined

  /** An ignored member has an empty value. */
  add(name: string, value: string): void {
    const { names, values } = this
    if (names.length === FEW) return this.addToMany(name, value)
    let at = names.length
    for (; at > 0 && (names[at - 1] as string) > name; at--) {
      names[at] = names[at - 1] as string
      values[at] = values[at - 1] as string
    }
    names[at] = name
    values[at] = value
  }

  get isFew(): boolean {
    return this.many === undefined
  }

  /** Only while `isFew`. Undefined if a name is repeated. */
  spellFew(): string | undefined {
    const { names, values } = this
    let all = '{'
    for (let at = 0; at < names.length; at++) {
      if (at > 0 && names[at] === names[at - 1]) return undefined
      if (values[at]) all = append(all, `${names[at]}:${values[at]}`)
    }
    return `${all}}`
  }

  /** Undefined if a name is repeated. */
  *spell(): Paced<string | undefined> {
    if (!this.many) return this.spellFew()
    let all = '{'
    let previous = ''
    let count = 0
    for (const line of this.many.inOrder()) {
      if (++count % STRETCH.items === 0) yield
      const name = line.slice(0, endOfString(line, 0))
      if (name === previous) return undefined
      if (line.length > name.length + 1) all = append(all, line)
      previous = name
    }
    return `${all}}`
  }

  private addToMany(name: string, value: string): void {
    if (!this.many) {
      this.many = new SortedLines()
      for (const [at, first] of this.names.entries()) this.many.add(`${first}:${this.values[at]}`)
    }
    this.many.add(`${name}:${value}`)
  }
}

/** Sorting this many takes a few milliseconds. */
const RUN_LENGTH = 8192

/**
 * Sorts any number of lines with no long pause. Each full run is sorted and kept as one text, which takes a fraction of
 * the memory of its separate lines, and the runs are merged as they are read.
 */
class SortedLines {
  private latest: string[] = []
  private runs: string[] | undefined

  add(line: string): void {
    if (this.latest.push(line) < RUN_LENGTH) return
    this.runs ??= []
    this.runs.push(`${this.latest.sort().join('\n')}\n`)
    this.latest = []
  }

  inOrder(): Iterable<string> {
    this.latest.sort()
    return this.runs ? merged([this.latest.values(), ...this.runs.map(linesOf)]) : this.latest
  }
}

function* linesOf(run: string): IterableIterator<string> {
  for (let start = 0; start < run.length; ) {
    const end = run.indexOf('\n', start)
    yield run.slice(start, end)
    start = end + 1
  }
}

function* merged(sources: IterableIterator<string>[]): IterableIterator<string> {
  const half = sources.length >> 1
  const sideOf = (some: IterableIterator<string>[]): IterableIterator<string> =>
    some.length === 1 ? (some[0] as IterableIterator<string>) : merged(some)
  const [left, right] = [sideOf(sources.slice(0, half)), sideOf(sources.slice(half))]
  let next = right.next()
  for (const line of left) {
    for (; !next.done && next.value < line; next = right.next()) yield next.value
    yield line
  }
  for (; !next.done; next = right.next()) yield next.value
}
