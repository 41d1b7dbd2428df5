/** Whose token a request to the admin port has. */
import { hash, timingSafeEqual } from 'node:crypto'
import { checkOptionNames } from '../../engine/options.js'
import { checkSignature } from '../keys/changes.js'
import type { Signature } from '../keys/keys.js'

export interface Operator {
  /** It goes into the history of each key that this token changes. */
  readonly name: string
  /** At least 16 visible ASCII characters. */
  readonly token: string | undefined
  /** This token sees every key and its response, and changes none. */
  readonly readOnly?: boolean | undefined
}

export interface Caller {
  /** Null for the shared token. */
  readonly name: string | null
  readonly readOnly: boolean
  /** Who acts and why, given what the request says of that. */
  sign(given: { readonly by?: string | null | undefined; readonly reason: string }): Signature
}

const TOKEN = /^[!-~]{16,}$/

/** Checks the tokens, and gives the function that finds a request's caller by its token. */
export function operatorFinder(
  shared: string | undefined,
  operators: readonly Operator[] = [],
): (token: string) => Caller | undefined {
  if (!Array.isArray(operators)) throw new TypeError('operators is not a list: write operators: [{ name, token }]')
  const callers = new Map<string, Caller>()
  if (shared !== undefined || operators.length === 0) {
    if (!TOKEN.test(shared ?? '')) {
      throw new RangeError('The admin port needs a token of at least 16 visible ASCII characters')
    }
    callers.set(`${shared}`, sharedCaller(operators))
  }
  for (const operator of operators) {
    const caller = namedCaller(operator)
    const token = operator.token ?? ''
    if (!TOKEN.test(token)) throw new RangeError(`${caller.name} needs a token of at least 16 visible ASCII characters`)
    if (callers.has(token)) throw new RangeError(`The token of ${caller.name} is given twice: give each a new one`)
    callers.set(token, caller)
  }

  const digests = [...callers].map(([token, caller]) => ({ digest: digestOf(token), caller }))
  return (token) => {
    const given = digestOf(token)
    return digests.find(({ digest }) => timingSafeEqual(digest, given))?.caller
  }
}

function namedCaller(operator: Operator): Caller {
  checkOptionNames('each of operators', operator, ['name', 'token', 'readOnly'])
  const { readOnly = false } = operator
  const name = typeof operator.name === 'string' ? operator.name.trim() : ''
  if (!name || name.length > 200) throw new RangeError('Each operator needs a name of 1 to 200 characters')
  if (typeof readOnly !== 'boolean') throw new TypeError(`readOnly of ${name} is neither true nor false`)
  return { name, readOnly, sign: ({ reason }) => checkSignature({ by: name, reason }) }
}

/** Whoever has the shared token types a name, but never that of an operator, whose name must prove who acted. */
function sharedCaller(operators: readonly Operator[]): Caller {
  return {
    name: null,
    readOnly: false,
    sign({ by, reason }) {
      const signature = checkSignature({ by: by ?? '', reason })
      if (operators.some(({ name }) => name.trim().toLowerCase() === signature.by.toLowerCase())) {
        throw new RangeError(`${signature.by} has a token of their own: use that one to act in this name`)
      }
      return signature
    },
  }
}

function digestOf(token: string): Buffer {
  return hash('sha256', token, 'buffer')
}
