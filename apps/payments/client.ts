import { createPrivateKey, type KeyObject, randomUUID, sign } from 'node:crypto'
import { type CallInit, type ClientOptions, createFetch, type IdempotentFetch, type KnownResponse } from 'unavez/client'
import type { Order } from './bodies.js'
import type { Credentials } from './credentials.js'
import { PATHS } from './paths.js'
import { signedText } from './signatures.js'
import type { PaymentType } from './tables.js'
import type { PaymentView } from './views.js'

/** An answer means that the provider accepted. An unknown outcome is thrown, as `UnknownOutcomeError`. */
export type Ending = { readonly status: number; readonly idempotencyKey: string } & (
  | { readonly ending: 'answer'; readonly replayed: boolean; readonly payment: PaymentView }
  | {
      readonly ending: 'rejection'
      readonly code: string
      readonly message: string
      /** The `FAILED` payment, if one was made. */
      readonly payment: PaymentView | undefined
    }
)

/** A partner's typed client. It signs each attempt, and retries with one key. */
export class PaymentsClient {
  private readonly privateKey: KeyObject
  private readonly fetch: IdempotentFetch

  constructor(
    private readonly baseUrl: string,
    private readonly credentials: Credentials,
    options: ClientOptions = {},
  ) {
    this.privateKey = createPrivateKey(credentials.privateKeyPem)
    this.fetch = createFetch({
      ...options,
      sign: ({ method, url, body }) => this.authHeaders(method, url.pathname + url.search, body),
    })
  }

  /** Give each order an `externalId` of its own, and an unknown outcome is looked up by it before it is thrown. */
  async create(type: PaymentType, order: Order, init: CallInit = {}): Promise<Ending> {
    const lookup = type !== 'CHARGE' && order.externalId ? () => this.lookUp(type, order) : undefined
    const response = await this.send('POST', PATHS[type], { lookup, ...init, body: JSON.stringify(order) })
    const { status, idempotencyKey, replayed } = response
    const body = await response.json().catch(() => ({}))
    if (response.ok) return { ending: 'answer', status, idempotencyKey, replayed, payment: body.data ?? body }
    const payment = body.data ?? (body.status === 'FAILED' ? body : undefined)
    return {
      ending: 'rejection',
      status,
      idempotencyKey,
      code: body.code,
      message: body.message ?? body.detail,
      payment,
    }
  }

  transaction(id: string): Promise<PaymentView> {
    return this.read(`/v1/co/transactions/${encodeURIComponent(id)}`)
  }

  /** The newest 100. */
  transactions(externalId: string): Promise<PaymentView[]> {
    return this.read(`/v1/co/transactions?${new URLSearchParams({ externalId })}`)
  }

  balance(): Promise<{ available: number; held: number }> {
    return this.read('/v1/co/balance')
  }

  /** Returns the secret that its events are signed with. */
  async setWebhook(url: string): Promise<string> {
    return (await this.read<{ secret: string }>('/v1/co/webhook', 'PUT', JSON.stringify({ url }))).secret
  }

  send(method: string, path: string, init: CallInit = {}): Promise<KnownResponse> {
    const header = path.startsWith('/v1/co/') ? 'X-Idempotency-Key' : 'Idempotency-Key'
    return this.fetch(new URL(path, this.baseUrl), {
      header,
      method,
      headers: { 'content-type': 'application/json' },
      ...init,
    })
  }

  authHeaders(method: string, path: string, body: string | Uint8Array = ''): Record<string, string> {
    if (!path.startsWith('/v1/co/')) return { Authorization: `Bearer ${this.credentials.secretKey}` }
    const [timestamp, nonce] = [`${Math.floor(Date.now() / 1000)}`, randomUUID()]
    const signature = sign('sha256', signedText(method, path, timestamp, nonce, Buffer.from(body)), this.privateKey)
    return {
      'X-Partner-Id': this.credentials.id,
      'X-Timestamp': timestamp,
      'X-Nonce': nonce,
      'X-Signature': signature.toString('base64'),
    }
  }

  /** A failed transaction proves nothing: its key was freed, and a delayed attempt may yet use it. */
  private async lookUp(type: PaymentType, { externalId, amount }: Order): Promise<Response | undefined> {
    const found = await this.transactions(externalId ?? '')
    const data = found.find(
      (payment) =>
        payment.type === type && payment.amount === amount && ['COMPLETED', 'PENDING'].includes(payment.status),
    )
    return data && Response.json({ data })
  }

  private async read<Data>(path: string, method = 'GET', body: string | null = null): Promise<Data> {
    const response = await this.send(method, path, { body, signal: AbortSignal.timeout(10_000) })
    const { data, message } = await response.json()
    if (!response.ok) throw new Error(`${method} ${path} was answered ${response.status}: ${message}`)
    return data
  }
}
