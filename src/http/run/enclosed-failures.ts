/** GraphQL and tRPC catch what a mutation throws, and report it inside a 200 or a 207. */

import { asBuffer } from '../../model/bytes.js'
import type { Outcome } from '../../model/record.js'
import { codingsIn, decode } from '../codings.js'
import { outcomeOfStatus, type Profile } from '../profiles.js'
import type { StoredResponse } from '../response.js'

type Json = Record<string, unknown>

/** The quick test that every response pays for. */
export function mayEncloseFailure({ status, headers, body }: StoredResponse, profile: Profile): boolean {
  if (status !== 200 && status !== 207 && outcomeOfStatus(profile, status) !== 'not-executed') return false
  return headers['content-encoding'] !== undefined || asBuffer(body).includes('"error')
}

/** What the failures inside a response mean. Undefined leaves it to its status. */
export async function outcomeOfEnclosed(
  response: StoredResponse,
  url: string,
  profile: Profile,
  limit: number,
): Promise<Outcome | undefined> {
  const { status, headers } = response
  const body = await decode(response.body, codingsIn(headers['content-encoding']), limit)
  if (!(body instanceof Uint8Array)) return undefined
  const text = asBuffer(body).toString()
  const isSuccess = status === 200 || status === 207
  // A streamed batch is always a 200, which tRPC marks only by this header.
  if (status === 207 || (isSuccess && `${headers.vary}`.includes('trpc-accept'))) return outcomeOfTrpc(text, profile)
  if (!text.includes('"errors"') || !/^[\s[]*\{\s*"(data|errors|extensions)"/.test(text)) return undefined
  const isNamedGraphql = /graphql/i.test(`${url.split('?', 1)} ${headers['content-type']}`)
  const results = [parse(text)].flat()
  if (isSuccess) return outcomeOfGraphql(results, isNamedGraphql)
  return refusalMayHideEffect(results, isNamedGraphql) ? 'unknown' : undefined
}

/** One resolver's error can give the whole response a status that frees the key, although other resolvers have run. */
function refusalMayHideEffect(results: readonly unknown[], isNamedGraphql: boolean): boolean {
  if (!results.every(isObject)) return false
  if (!isNamedGraphql && !results.flatMap(errorsOf).some(({ locations }) => Array.isArray(locations))) return false
  return results.some((result) => 'data' in result && !(results.length === 1 && isOwnRefusal(result)))
}

/** Whether the request had one mutation, whose own resolver threw. Null data does not say how many it had. */
function isOwnRefusal(result: Json): boolean {
  const isOnlyField = isObject(result.data) && Object.keys(result.data).length === 1
  return isOnlyField && errorsOf(result).every(({ path }) => Array.isArray(path) && path.length === 1)
}

function errorsOf({ errors }: Json): Json[] {
  return Array.isArray(errors) ? errors.filter(isObject) : []
}

/** `results` has several members for a batch. */
function outcomeOfGraphql(results: readonly unknown[], isNamedGraphql: boolean): Outcome | undefined {
  if (!results.every(isObject)) return undefined
  const outcomes = results.map((result): Outcome => {
    const errors = errorsOf(result)
    // Other APIs have lists of errors too, which say nothing of a throw.
    const isGraphql =
      isNamedGraphql || errors.some(({ path, locations }) => Array.isArray(locations ?? ('data' in result && path)))
    if (errors.length === 0 || !isGraphql) return 'executed'
    // GraphQL leaves `data` out only if execution never began. A proxy's error may lack it too, but has no location.
    const isInvalidDocument = !('data' in result) && errors.every(({ path, locations }) => locations && !path)
    return isInvalidDocument ? 'not-executed' : 'unknown'
  })
  if (outcomes.includes('unknown')) return 'unknown'
  return outcomes.includes('executed') ? undefined : 'not-executed'
}

/** Each call's error has the status that the call would have got alone. A stream has one JSON value on each line. */
function outcomeOfTrpc(text: string, profile: Profile): Outcome | undefined {
  const pending = text
    .split('\n')
    .filter((line) => line.includes('"error"'))
    .map(parse)
  // Transformers and streams nest an error at several depths, so it is known by its shape.
  for (const value of pending) {
    if (typeof value !== 'object' || value === null) continue
    if (isJsonRpcError(value)) {
      const status = isObject(value.data) ? value.data.httpStatus : undefined
      if (typeof status !== 'number' || outcomeOfStatus(profile, status) === 'unknown') return 'unknown'
    } else for (const member of Object.values(value)) pending.push(member)
  }
  return undefined
}

function isJsonRpcError(value: object): value is Json {
  const { code, message } = value as Json
  return typeof message === 'string' && typeof code === 'number' && code >= -32768 && code <= -32000
}

function isObject(value: unknown): value is Json {
  return typeof value === 'object' && value !== null && !Array.isArray(value)
}

function parse(text: string): unknown {
  try {
    return JSON.parse(text)
  } catch {
    return undefined
  }
}
