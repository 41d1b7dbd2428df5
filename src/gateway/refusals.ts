import { HELD } from '../http/answer/answers.js'
import type { Refusal } from '../http/answer/refusals.js'

const RETRY_SOON = { 'retry-after': '1' }
const CLOSE = { connection: 'close' }

export const GATEWAY_REFUSALS = {
  unreachable: {
    status: 502,
    code: 'UPSTREAM_UNREACHABLE',
    message: 'The API could not be reached, so this attempt had no effect. Retry with the same key.',
    headers: RETRY_SOON,
  },
  down: {
    status: 503,
    code: 'UPSTREAM_UNAVAILABLE',
    message: 'The API is down, so this attempt had no effect. Retry with the same key.',
    headers: RETRY_SOON,
  },
  broken: {
    status: 502,
    code: 'UPSTREAM_FAILED',
    message:
      'The API broke off without a whole answer. The request may have taken effect: do not send it under a new key.',
    headers: HELD,
  },
  timedOut: {
    status: 504,
    code: 'UPSTREAM_TIMEOUT',
    message: 'The API did not answer in time. The request may still take effect: retry with the same key.',
    headers: HELD,
  },
  authUnavailable: {
    status: 503,
    code: 'AUTH_UNAVAILABLE',
    message: 'Credentials cannot be checked just now, so this attempt had no effect. Retry with the same key.',
    headers: RETRY_SOON,
  },
  superseded: {
    status: 503,
    code: 'GATEWAY_SUPERSEDED',
    message: 'This gateway is being replaced, so this attempt had no effect. Retry with the same key.',
    // On a new connection, the retry may reach another gateway.
    headers: { ...RETRY_SOON, ...CLOSE },
  },
  fault: { status: 500, code: 'GATEWAY_FAULT', message: 'The gateway failed. Retry with the same key.' },
  malformed: { status: 400, code: 'REQUEST_MALFORMED', message: 'This is not a valid HTTP request.', headers: CLOSE },
  headersTooLarge: {
    status: 431,
    code: 'REQUEST_HEADERS_TOO_LARGE',
    message: 'The headers are too large.',
    headers: CLOSE,
  },
} as const satisfies Record<string, Refusal>
