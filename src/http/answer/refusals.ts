import type { Profile } from '../profiles.js'
import type { ResponseHeaders, StoredResponse } from '../response.js'

export interface Refusal {
  readonly status: number
  readonly code: string
  readonly message: string
  readonly headers?: ResponseHeaders
}

const RETRY_SOON = { 'retry-after': '1' }

export const REFUSALS = {
  noTenant: {
    status: 401,
    code: 'IDEMPOTENCY_TENANT_REQUIRED',
    message: 'The request does not say whose it is: authenticate, and send it again.',
  },
  keyRequired: ({ header }: Profile): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_KEY_REQUIRED',
    message: `The ${header} header is required. Send a new UUID for each operation, and the same one on its retries.`,
  }),
  keyInvalid: ({ header, keyRule }: Profile): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_KEY_INVALID',
    message: `The ${header} header must be sent once, with ${keyRule}`,
  }),
  keyFieldRequired: (field: string): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_KEY_REQUIRED',
    message: `The body's field ${field} is required. Send a new UUID for each operation, and the same one on its retries.`,
  }),
  keyFieldInvalid: ({ keyRule }: Profile, field: string): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_KEY_INVALID',
    message: `The body's field ${field} must be a string of ${keyRule}`,
  }),
  twoKeys: ({ header }: Profile, field: string): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_KEY_INVALID',
    message: `The ${header} header and the body's field ${field} give two keys. Send one, or the same in both.`,
  }),
  uniqueRequired: (field: string | undefined): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_UNIQUE_REQUIRED',
    message: `The field ${field ?? 'that says what is being paid'} is required, as a string or a whole number. Send a number of over 15 digits as a string.`,
  }),
  duplicate: {
    status: 409,
    code: 'IDEMPOTENCY_DUPLICATE',
    message:
      'A different request, under another key, has paid for this already or may be paying for it. This one did not run. Look that payment up.',
  },
  tooLarge: (limit: number): Refusal => ({
    status: 413,
    code: 'IDEMPOTENCY_REQUEST_TOO_LARGE',
    message: `The request body is larger than ${limit} bytes.`,
  }),
  busy: (limit: number, code = 'IDEMPOTENCY_BUSY'): Refusal => ({
    status: 503,
    code,
    message: `Your share of the ${limit} bytes for large requests and responses is in use, so this attempt had no effect. Retry with the same key.`,
    headers: RETRY_SOON,
  }),
  incomplete: {
    status: 408,
    code: 'IDEMPOTENCY_REQUEST_INCOMPLETE',
    message: 'The request body did not arrive whole and in time, so it was not processed.',
  },
  tooDeep: (limit: number): Refusal => ({
    status: 400,
    code: 'IDEMPOTENCY_REQUEST_TOO_DEEP',
    message: `The request body is nested more than ${limit} levels deep.`,
  }),
  'different-request': {
    status: 422,
    code: 'IDEMPOTENCY_KEY_REUSED',
    message: 'This key was already used for a different request. A new operation needs a new key.',
  },
  running: {
    status: 409,
    code: 'IDEMPOTENCY_IN_FLIGHT',
    message: 'A request with this key is still being processed. Retry shortly, with the same key.',
    headers: RETRY_SOON,
  },
  tooManyWaiters: (limit: number): Refusal => ({
    status: 409,
    code: 'IDEMPOTENCY_IN_FLIGHT',
    message: `A request with this key is still being processed, and you have your share of the ${limit} requests that may wait. Retry shortly, with the same key.`,
    headers: RETRY_SOON,
  }),
  notLoaded: {
    status: 503,
    code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
    message: "This key's response cannot be loaded just now. Retry with the same key.",
    headers: { ...RETRY_SOON, 'idempotency-status': 'unknown' },
  },
  unknown: {
    status: 409,
    code: 'IDEMPOTENCY_CONFLICT',
    message:
      'A request with this key may have taken effect. Do not send it under a new key: ask again later, or look it up.',
  },
  completed: {
    status: 409,
    code: 'IDEMPOTENCY_CONFLICT',
    message:
      'A request with this key was processed, but its response is not stored. Do not send it under a new key: look it up.',
  },
  cancelled: {
    status: 409,
    code: 'IDEMPOTENCY_CANCELLED',
    message:
      'The request with this key was cancelled, and nothing runs under this key again. Look it up before you send it under a new key.',
  },
  'other-credential': {
    status: 409,
    code: 'IDEMPOTENCY_CONFLICT',
    message:
      'This key and request came before with another credential, and may have taken effect. If that was you, do not send it under a new key: look it up.',
  },
  otherService: (advice: string): Refusal => ({ status: 409, code: 'IDEMPOTENCY_OTHER_SERVICE', message: advice }),
  stepsChanged: {
    status: 409,
    code: 'IDEMPOTENCY_CONFLICT',
    message:
      'A request with this key was partly done, and cannot go on until the API is mended. Do not send it under a new key: ask again later.',
  },
  stepsFailed: {
    status: 500,
    code: 'IDEMPOTENCY_STEPS_FAILED',
    message: 'The request could not be finished. Retry with the same key.',
  },
  unavailable: {
    status: 503,
    code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
    message: 'Keys cannot be checked just now, so this attempt had no effect. Retry with the same key.',
    headers: RETRY_SOON,
  },
  notCommitted: {
    status: 500,
    code: 'IDEMPOTENCY_COMMIT_UNKNOWN',
    message: 'The database did not confirm this request, so it may or may not have taken effect. Look it up.',
  },
  unreadable: {
    status: 500,
    code: 'IDEMPOTENCY_RECORD_UNREADABLE',
    message: 'This key is taken, but its record cannot be read. Do not send the request under a new key.',
  },
} as const satisfies Record<string, Refusal | ((...details: never[]) => Refusal)>

/** A problem's title is the phrase of its status, which a profile may choose. */
const TITLES: Readonly<Record<number, string>> = {
  200: 'OK',
  202: 'Accepted',
  400: 'Bad Request',
  401: 'Unauthorized',
  402: 'Payment Required',
  403: 'Forbidden',
  404: 'Not Found',
  405: 'Method Not Allowed',
  406: 'Not Acceptable',
  407: 'Proxy Authentication Required',
  408: 'Request Timeout',
  409: 'Conflict',
  410: 'Gone',
  411: 'Length Required',
  412: 'Precondition Failed',
  413: 'Payload Too Large',
  414: 'URI Too Long',
  415: 'Unsupported Media Type',
  416: 'Range Not Satisfiable',
  417: 'Expectation Failed',
  418: "I'm a Teapot",
  421: 'Misdirected Request',
  422: 'Unprocessable Entity',
  423: 'Locked',
  424: 'Failed Dependency',
  425: 'Too Early',
  426: 'Upgrade Required',
  428: 'Precondition Required',
  429: 'Too Many Requests',
  431: 'Request Header Fields Too Large',
  451: 'Unavailable For Legal Reasons',
  500: 'Internal Server Error',
  501: 'Not Implemented',
  502: 'Bad Gateway',
  503: 'Service Unavailable',
  504: 'Gateway Timeout',
  505: 'HTTP Version Not Supported',
  506: 'Variant Also Negotiates',
  507: 'Insufficient Storage',
  508: 'Loop Detected',
  509: 'Bandwidth Limit Exceeded',
  510: 'Not Extended',
  511: 'Network Authentication Required',
}

/** A refusal in the profile's error shape. */
export function renderRefusal(profile: Profile, refusal: Refusal): StoredResponse {
  const { status = refusal.status, code, type } = profile.refusals?.[refusal.code] ?? {}
  const { message } = refusal
  const bodies = {
    problem: { type: 'about:blank', title: TITLES[status], status, detail: message, code: code ?? refusal.code },
    plain: { code: code ?? refusal.code, message },
    stripe: {
      error: {
        type: type ?? (status >= 500 ? 'api_error' : 'invalid_request_error'),
        code: code ?? refusal.code.toLowerCase(),
        message,
      },
    },
  }
  const contentType = profile.errorFormat === 'problem' ? 'application/problem+json' : 'application/json; charset=utf-8'
  return {
    status,
    headers: { 'content-type': contentType, 'cache-control': 'no-store', ...refusal.headers },
    body: Buffer.from(JSON.stringify(bodies[profile.errorFormat])),
  }
}
