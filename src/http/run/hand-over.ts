/** What becomes of a route's response, once its key is a defined operation's. No status changes that key. */
import type { Engine } from '../../engine/engine.js'
import { ANSWER } from '../../engine/storage/slots.js'
import type { Work } from '../../engine/work/work.js'
import { current, keepAnswer } from '../../model/claims.js'
import type { KeyRecord } from '../../model/record.js'
import { HELD, replayOfOwn } from '../answer/answers.js'
import type { Exchange } from '../exchange.js'
import type { StoredResponse } from '../response.js'
import { type Author, payloadOf, speaksForHandler } from './outcome.js'
import type { Delivery } from './run.js'

export async function deliverProgress(
  exchange: Exchange,
  work: Work,
  response: StoredResponse,
  author: Author,
): Promise<Delivery> {
  const { engine, policy } = exchange.parts
  const { attempt, progress } = work
  const { status } = response
  await attempt.finish({ outcome: 'not-executed' })
  const isHandlers = author.by !== 'error-handler' && speaksForHandler(author, status, policy.profile)
  const hasEnded = progress?.state === 'completed' || progress?.state === 'cancelled'
  const isFinal = hasEnded && isHandlers && status < 500
  const payload = isFinal && payloadOf(exchange, response)
  // If the store fails, a retry runs the route again, and gets the same progress.
  if (payload) await saveAnswer(engine, attempt.claimed, payload).catch(() => {})

  // An error must not tell the caller that nothing has happened.
  const isProvisional = progress?.state === 'unknown' || (status >= 400 && !isFinal && progress?.state !== 'released')
  const headers = isProvisional ? HELD : undefined
  const isSuccessOfRetry = policy.profile.successReplay && status < 300 && progress?.started === false
  return isSuccessOfRetry ? { instead: await replayOfOwn(exchange, response, headers) } : { headers }
}

async function saveAnswer(
  { tools: { records, payloads } }: Engine,
  claimed: KeyRecord,
  plain: Uint8Array,
): Promise<void> {
  const seen = await records.read(claimed)
  const ended = current(seen)
  if (!ended || !keepAnswer(ended, plain)) return
  const { payload, saveChunks } = payloads.seal(ended, ANSWER, plain, { isFinal: true })
  await saveChunks?.()
  await records.update(seen, ({ record }) =>
    record?.operationId === ended.operationId ? keepAnswer(record, payload) : undefined,
  )
}
