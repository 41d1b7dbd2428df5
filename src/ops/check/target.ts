import { type ClientRequest, request as httpRequest, type IncomingHttpHeaders } from 'node:http'
import { request as httpsRequest } from 'node:https'
import { setTimeout as sleep } from 'node:timers/promises'
import { messageOf } from '../../engine/events.js'
import type { Profile } from '../../http/profiles.js'
import type { Signer } from './signer.js'

/** How one tenant authenticates. */
export interface Credential {
  readonly headers: Readonly<Record<string, string>>
  readonly sign: Signer | undefined
}

export interface Sample extends Credential {
  readonly url: URL
  readonly method: string
  /** Valid JSON. */
  readonly body: string
  readonly profile: Profile
  readonly timeoutMs: number
}

/** How a request differs from the sample. */
interface Variation {
  readonly key: string | undefined
  readonly body?: string
  /** A second tenant's, which is laid over the sample's. */
  readonly credential?: Credential
}

interface Message {
  readonly headers: Readonly<Record<string, string>>
  readonly bytes: Buffer
}

export interface Reply {
  /** 0 if no whole response came. The body then says why. */
  readonly status: number
  readonly headers: IncomingHttpHeaders
  readonly body: string
  readonly ms: number
}

const LARGEST_REPLY = 1024 * 1024

export const succeeded = ({ status }: Reply): boolean => status >= 200 && status < 300

/** The endpoint under test. Each request has a connection of its own, and none is ever sent again. */
export class Target {
  sent = 0

  constructor(readonly sample: Sample) {}

  async send(variation: Variation): Promise<Reply> {
    return (await this.prepare(await this.compose(variation))).release()
  }

  /** All but the last byte of each is sent first, so that they arrive together. */
  async sendTogether(variation: Variation, count: number): Promise<Reply[]> {
    // All are signed before any connects, so that a slow signer leaves no connection waiting.
    const messages: Message[] = []
    while (messages.length < count) messages.push(await this.compose(variation))
    const prepared = await Promise.all(messages.map((message) => this.prepare(message)))
    return Promise.all(prepared.map(({ release }) => release()))
  }

  async sendAndHangUp(variation: Variation, afterMs: number): Promise<void> {
    const { release, request } = await this.prepare(await this.compose(variation))
    void release()
    await sleep(afterMs)
    request.destroy()
  }

  private async compose({ key, body = this.sample.body, credential }: Variation): Promise<Message> {
    const { url, method, profile } = this.sample
    const bytes = Buffer.from(body)
    const sign = credential?.sign ?? this.sample.sign
    const headers: Record<string, string> = {
      'content-type': 'application/json',
      ...this.sample.headers,
      ...credential?.headers,
      ...(await sign?.({ method, url, key, body: bytes })),
      'content-length': `${bytes.length}`,
    }
    delete headers[profile.header.toLowerCase()]
    if (key !== undefined) headers[profile.header] = key
    return { headers, bytes }
  }

  private async prepare({ headers, bytes }: Message): Promise<{ request: ClientRequest; release(): Promise<Reply> }> {
    const { url, method, timeoutMs } = this.sample
    const request = (url.protocol === 'https:' ? httpsRequest : httpRequest)(url, {
      method,
      headers,
      agent: false,
      signal: AbortSignal.timeout(timeoutMs),
    })
    this.sent++
    let startedAt = performance.now()
    const reply = new Promise<Reply>((resolve) => {
      const fail = (error: Error): void =>
        resolve({
          status: 0,
          headers: {},
          body: error.name === 'AbortError' ? 'timed out' : messageOf(error),
          ms: performance.now() - startedAt,
        })
      request.setNoDelay(true)
      request.on('error', fail).on('response', (response) => {
        let text = ''
        response.setEncoding('utf8').on('error', fail)
        response.on('data', (chunk: string) => {
          text += chunk
          if (text.length > LARGEST_REPLY) request.destroy(new Error('the response is larger than 1 MiB'))
        })
        response.on('end', () =>
          resolve({
            status: response.statusCode ?? 0,
            headers: response.headers,
            body: text,
            ms: performance.now() - startedAt,
          }),
        )
      })
    })
    await Promise.race([reply, new Promise((written) => request.write(bytes.subarray(0, -1), written))])
    return {
      request,
      release() {
        startedAt = performance.now()
        request.end(bytes.subarray(-1))
        return reply
      },
    }
  }
}
