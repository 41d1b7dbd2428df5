import { isValue, jsonIn } from '../../engine/work/values.js'
import { type StoredResponse, unpackResponse } from '../../http/response.js'

/** A key's payload as an operator sees it. The value of `once` is shown as the JSON body of a 200. */
export function responseIn(payload: Uint8Array): StoredResponse {
  if (isValue(payload)) return { status: 200, headers: {}, body: Buffer.from(jsonIn(payload)) }
  const response = unpackResponse(payload)
  const headers = Object.entries(response.headers).filter(([name]) => !name.startsWith(':'))
  return { ...response, headers: Object.fromEntries(headers) }
}
