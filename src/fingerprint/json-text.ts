/** Reading and editing JSON as text, so that no number is rounded on the way. */

import { endOfString } from './canonical.js'
import { stepsOf } from './ignored.js'
import { atOnce, type Paced, STRETCH } from './paced.js'

export interface Member {
  /** An array's items are named by their index. */
  readonly name: string
  readonly source: string
}

const utf8 = new TextDecoder('utf-8', { fatal: true })

/** Without a BOM. Undefined unless it is UTF-8, since replacement characters would make different bytes alike. */
export function textOf(bytes: Uint8Array): string | undefined {
  try {
    return utf8.decode(bytes)
  } catch {
    return undefined
  }
}

export function isJson(text: string): boolean {
  try {
    JSON.parse(text)
    return true
  } catch {
    return false
  }
}

/** The members of a valid, trimmed JSON object or array; none for any other value. */
export function* membersOf(json: string): Generator<Member> {
  const isObject = json.startsWith('{')
  if (!isObject && !json.startsWith('[')) return
  let [depth, index, start, name] = [0, 0, 1, '']
  for (let at = 1; at < json.length; at++) {
    const character = json[at]
    if (character === '"') at = (endOfString(json, at) || json.length) - 1
    else if (character === '{' || character === '[') depth++
    else if (depth > 0) depth -= character === '}' || character === ']' ? 1 : 0
    else if (character === ':') {
      name = JSON.parse(json.slice(start, at))
      start = at + 1
    } else if (character === ',' || at === json.length - 1) {
      const source = json.slice(start, at).trim()
      if (source) yield { name: isObject ? name : `${index++}`, source }
      start = at + 1
    }
  }
}

export function objectOf(members: Iterable<Member>): string {
  return `{${Array.from(members, ({ name, source }) => `${JSON.stringify(name)}:${source}`).join(',')}}`
}

/** The source text of the value that a pointer names in valid JSON. */
export function sourceAt(json: string, pointer: string): string | undefined {
  return atOnce(findSource(json, pointer))
}

export function* findSource(json: string, pointer: string): Paced<string | undefined> {
  let source: string | undefined = json.trim()
  for (const step of stepsOf(pointer)) {
    const parent: string = source ?? ''
    source = undefined
    let count = 0
    for (const member of membersOf(parent)) {
      if (member.name === step) source = member.source
      if (++count % STRETCH.items === 0 || member.source.length > STRETCH.items) yield
    }
  }
  return source
}

/** What `JSON.parse` gives for valid JSON. `read` is given the text of each name, and of each value that has no members. */
export function* parseJson(json: string, read: (token: string) => unknown = JSON.parse): Paced<unknown> {
  const root: unknown[] = []
  const open: (unknown[] | Record<string, unknown>)[] = [root]
  const tokens = /[{}[\]"]|[\w.+-]+/g
  let name: string | undefined
  for (let count = 1, token = tokens.exec(json); token; token = tokens.exec(json)) {
    if (++count % STRETCH.items === 0) yield
    const [first] = token
    if (first === '}' || first === ']') {
      open.pop()
      continue
    }
    if (first === '"') tokens.lastIndex = endOfString(json, token.index)
    const value = first === '{' ? {} : first === '[' ? [] : read(json.slice(token.index, tokens.lastIndex))
    const parent = open.at(-1)
    if (Array.isArray(parent)) parent.push(value)
    else if (name === undefined) name = value as string
    else {
      // An assignment to `__proto__` would set the prototype.
      if (name in Object.prototype)
        Object.defineProperty(parent, name, { value, enumerable: true, writable: true, configurable: true })
      else (parent as Record<string, unknown>)[name] = value
      name = undefined
    }
    if (first === '{' || first === '[') open.push(value as unknown[])
  }
  return root[0]
}
