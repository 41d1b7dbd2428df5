import type { KeyRecord } from '../core/model/record.js'
import { type Place, secretIdOf, type Vault } from '../core/storage/vault.js'
import { type StoredResponse, unpackResponse } from '../http/response.js'
import { isValue, jsonIn } from '../work/values.js'

/** A key's payload as an operator sees it. The value of `once` is shown as the JSON body of a 200. */
export function responseIn(payload: Uint8Array): StoredResponse {
  if (isValue(payload)) return { status: 200, headers: {}, body: Buffer.from(jsonIn(payload)) }
  const response = unpackResponse(payload)
  const headers = Object.entries(response.headers).filter(([name]) => !name.startsWith(':'))
  return { ...response, headers: Object.fromEntries(headers) }
}

/** The record with every payload under the vault's first secret. Undefined if it is so already. */
export function reencrypted(vault: Vault, record: KeyRecord): KeyRecord | undefined {
  const { attempt, payload, input, steps } = record
  const { secretId } = vault
  const stored = [payload, input, ...steps.map(({ value }) => value)]
  const isCurrent = stored.every((bytes) => !bytes || secretIdOf(bytes) === secretId)
  if (isCurrent && (!attempt || attempt.terms.secretId === secretId)) return undefined
  const reseal = (place: Place, bytes: Uint8Array | undefined): Uint8Array | undefined =>
    bytes && vault.seal(record, place, vault.open(record, place, bytes))
  return {
    ...record,
    attempt: attempt && { ...attempt, terms: { ...attempt.terms, secretId } },
    payload: reseal('result', payload),
    input: reseal('input', input),
    steps: steps.map((step) => ({ ...step, value: reseal(`step ${step.name}`, step.value) })),
  }
}
